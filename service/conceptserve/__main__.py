from conceptserve.cli import main

main()
