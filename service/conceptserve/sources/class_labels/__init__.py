"""Reading the class labels of images from directories, tables and Python datasets."""
