"""`vision.masks`: photos with a segmentation mask for each."""
