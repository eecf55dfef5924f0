"""Learn a layout by running a loader, or an export, on storage-less tensors."""
