"""Block sizes, thresholds and limits, which tests make small. Only the sizes of segments show in the output."""

from batchcli.core.record import record


@record
class Tuning:
    # What a task reads. Some costs are paid once for each column, so wide tables get more.
    chunk_bytes: int = 4 << 20
    chunk_bytes_per_column: int = 2 << 10
    # A task needs up to so many times its chunk's size in memory.
    expansion: int = 24
    # What a task assembles: small enough for the processor's cache, and large enough that threads seldom meet.
    block_bytes: int = 4 << 20
    block_bytes_per_column: int = 16 << 10
    # The most of the budget's room that the scan may keep, and that the encoded rows may then take.
    kept_share: float = 0.4
    # Beyond this, copies of pipes and downloads go to temporary files.
    copied_bytes: int = 64 << 20
    # Larger spill files and windows gain nothing until their frames get small.
    spill_bytes: int = 64 << 20
    least_frame_bytes: int = 64 << 10
    # How much of an unshuffled input waits for its batches.
    in_order_bytes: int = 16 << 20
    # A larger shard is assembled in parts, however much memory there is.
    whole_bytes: int = 32 << 20
    # What a file's writer makes whole: a Parquet row group or an Arrow record batch, and a stretch of compressed text.
    segment_bytes: int = 32 << 20
    text_segment_bytes: int = 8 << 20
    fast_paths: bool = True  # whether the kernel and the joining of small files may be used

    longest_record: int = 128 << 20
    largest_workbook: int = 2 << 30  # unpacked
    connect_seconds: float = 5
    retry_seconds: float = 0.5  # before a second attempt. It doubles for each later one
    most_classes: int = 100_000  # that `inspect` counts one by one
    sampled_rows: int = 400_000  # that `inspect` draws its plots from

    system_root: str = "/"  # the folder that holds /proc and /sys
    # Whether batchcli is the program and not a library in it, and so may change settings of the whole process.
    owns_process: bool = False

    def chunk_size(self, width: int) -> int:
        """Return how many bytes one task should read from a table with `width` columns."""
        return max(self.chunk_bytes, self.chunk_bytes_per_column * width)
