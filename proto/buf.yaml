version: v2
lint:
  use: [STANDARD]
  # The Open Inference Protocol fixes its own names.
  ignore: [inference]
breaking:
  use: [WIRE_JSON]
