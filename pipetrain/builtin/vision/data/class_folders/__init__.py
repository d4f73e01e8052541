"""`vision.folder`: a folder of images for each class."""
