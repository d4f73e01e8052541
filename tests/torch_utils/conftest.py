from pipeline_kit import in_empty_folder  # noqa: F401
