train: train/images
names: [tile]
