"""Puts the manifest of a run together."""

import os
from dataclasses import replace
from itertools import starmap
from typing import Any

from batchcli.core.context import Context
from batchcli.core.paths import display_path, is_url
from batchcli.formats.file_names import STDOUT
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.typed.schema_metadata import hub_features
from batchcli.shards.checksums import fingerprint_inputs
from batchcli.shards.manifest import FileRecord, InputRecord, Manifest
from batchcli.write.sink import Job, Sink


def describe(job: Job) -> Manifest:
    """Return a manifest with the job's options and columns, but with no inputs and no files."""
    table = job.table
    layout = table.layout
    names = layout.names()
    return Manifest(
        order_version=job.schedule.order_version,
        options=job.options,
        inputs=[],
        encodings=list(table.provenance.encodings),
        source_rows=table.rows if job.source_rows is None else job.source_rows,
        schema=[column.as_written().field for column in layout.columns],
        features=layout.names(layout.features),
        labels=layout.names(layout.labels),
        label_classes=table.label_classes,
        lengths={names[padded]: names[lengths] for padded, lengths in layout.lengths.items()},
        as_typed=[],
        widths={},
        rejected_rows=job.rejected_rows,
        shards=[],
        duplicate_rows=job.schedule.duplicate_rows,
        sources=list(job.schedule.sources),
        fitted=list(table.fitted),
        hub_features=hub_features(layout.columns),
        column_types=list(table.provenance.column_types),
        renamed_columns=list(table.provenance.renamed_columns),
    )


def describe_with_inputs(sink: Sink[Any, Any], context: Context) -> Manifest:
    """Return the manifest of a sink's job with its inputs, which are read for their fingerprints only once."""
    job = sink.job
    manifest = describe(job)
    stream = job.stream
    if stream and not stream.has_ended:
        # How far a stream had been read when --max-batches stopped it depends on timing, so that is not recorded.
        return replace(manifest, source_rows=sink.highest_row_id + 1, rejected_rows=stream.rejected_rows)
    if stream:
        manifest = replace(manifest, source_rows=stream.rows, rejected_rows=stream.rejected_rows)
        if stream_record := stream.input_record():
            return replace(manifest, inputs=[stream_record])
    if sink.inputs is None:
        listings = list(starmap(InputRecord, job.table.provenance.listings))
        folders = {listing.path for listing in listings}
        files = [origin for origin in job.origins if origin.path not in folders]
        sink.inputs = fingerprint_inputs(files, context) + listings
    return replace(manifest, inputs=sink.inputs)


def add_files(manifest: Manifest, files: list[FileRecord], output: OutputOptions) -> Manifest:
    """Return the manifest with the records of the plain files, or of stdout, that the run has written."""
    options = manifest.options
    if output.output_file is not None:
        options = options | {"output_file": display_path(output.output_file)}
    records = [
        replace(file, path=_make_relative(display_path(file.path), output.manifest))
        for file in sorted(files, key=lambda file: file.path)
    ]
    return replace(manifest, options=options, files=records)


def _make_relative(path: str, manifest_path: str | None) -> str:
    """Return a file's path from its manifest's folder, so that a copy of both stands for the copied file."""
    if manifest_path is None or path == STDOUT or is_url(path) or is_url(manifest_path):
        return path
    folder, name = os.path.split(path)
    manifest_folder = os.path.realpath(os.path.dirname(manifest_path))
    return os.path.relpath(os.path.join(os.path.realpath(folder), name), manifest_folder)
