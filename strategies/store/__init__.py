"""Where models lie between rounds."""

from .array_file import DamagedStoreError
from .base import Store
from .files import FileStore
from .model_file import ModelFile

__all__ = ["DamagedStoreError", "FileStore", "ModelFile", "Store"]
