"""Finds the photos, masks, splits and class names in a folder or a labelling tool's export."""
