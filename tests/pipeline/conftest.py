from pipeline_kit import in_empty_folder, install  # noqa: F401
