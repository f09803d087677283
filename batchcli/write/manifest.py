"""Puts a run's manifest together."""

import os
from dataclasses import replace
from typing import Any

from batchcli.core.context import Context
from batchcli.core.paths import display_path, is_url
from batchcli.formats.file_names import STDOUT
from batchcli.formats.typed.schema_metadata import hub_features
from batchcli.shards.fingerprints import fingerprints
from batchcli.shards.manifest import Manifest
from batchcli.write.sink import Job, Sink


def describe(job: Job) -> Manifest:
    """All that does not depend on where the rows went."""
    table, layout, names = job.table, job.table.layout, job.table.layout.names()
    return Manifest(
        order_version=job.schedule.order_version,
        options=job.options,
        inputs=[],
        encodings=list(table.provenance.encodings),
        source_rows=table.rows if job.source_rows is None else job.source_rows,
        schema=[column.field for column in layout.columns],
        features=layout.names(layout.features),
        labels=layout.names(layout.labels),
        label_classes=table.label_classes,
        lengths={names[at]: names[own] for at, own in layout.lengths.items()},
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


def describe_files(sink: Sink[Any, Any], context: Context) -> Manifest:
    job = sink.job
    inputs = fingerprints(job.origins, context)
    job.table.check_unchanged()
    path = job.output.output_file
    options = job.options | ({} if path is None else {"output_file": display_path(path)})
    files = [replace(it, path=_seen_from(job.output.manifest, it.path)) for it in sink.files]
    return replace(describe(job), options=options, inputs=inputs, files=files)


def _seen_from(manifest: str | None, path: str) -> str:
    """So that a copy of the manifest and its files stands for the copies."""
    if manifest is None or path == STDOUT or is_url(path) or is_url(manifest):
        return path
    folder, name = os.path.split(path)
    return os.path.relpath(
        os.path.join(os.path.realpath(folder), name), os.path.realpath(os.path.dirname(manifest))
    )
