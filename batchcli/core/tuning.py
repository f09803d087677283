"""Block sizes, thresholds and limits. None but the segments' shows in the output."""

from batchcli.core.record import record


@record
class Tuning:
    # What a task reads. Some costs are paid once for each column, so wide tables get more.
    chunk_bytes: int = 4 << 20
    chunk_bytes_per_column: int = 2 << 10
    # A task takes up to so many times its chunk's size.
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
    fast_paths: bool = True

    longest_record: int = 128 << 20
    largest_workbook: int = 2 << 30  # unpacked
    connect_seconds: float = 5
    retry_seconds: float = 0.5  # before a second attempt. It doubles for each later one
    most_classes: int = 100_000  # that `inspect` counts one by one
    sampled_rows: int = 400_000  # for its pictures

    system_root: str = "/"  # above /proc and /sys
    # Whether settings that reach the whole process, as Arrow's thread count does, are ours to make.
    owns_process: bool = False

    def chunk_size(self, width: int) -> int:
        return max(self.chunk_bytes, self.chunk_bytes_per_column * width)
