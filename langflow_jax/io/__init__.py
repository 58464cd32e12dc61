"""What is stored: runs, checkpoints, exports and published layouts, on a disk or in a bucket."""
