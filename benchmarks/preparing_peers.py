"""The scripts that prepare a training set without batchcli, and the checks that either did the whole job.

`python -m benchmarks.preparing_peers FUNCTION OUTPUT INPUT...`. Each imports only its own libraries.
"""

import os
import sys

os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
WEIGHTS, PACK = [0.5, 0.3, 0.2], 2048
WINDOW, HORIZON = 28, 7


def pack(output, path):
    import pyarrow.parquet as pq
    from datasets import Dataset
    from trl import pack_dataset

    # Straight through Arrow, which saves it the cache that `load_dataset` writes.
    packs = pack_dataset(Dataset(pq.read_table(path), fingerprint="0"), PACK, "bfd")
    pq.write_table(packs.data.table, output)


def pack_is_right(output, path):
    import polars as pl

    def totals(path):
        lists = pl.col("input_ids").list
        sums = pl.col("input_ids").explode().cast(pl.Int64).sum()
        return (
            pl.scan_parquet(path)
            .select(most=lists.len().max(), count=lists.len().sum(), total=sums)
            .collect()
            .row(0)
        )

    (most, *found), (_, *wanted) = totals(output), totals(path)
    return most <= PACK and found == wanted


def mix(output, *paths):
    import pyarrow.json
    from datasets import Dataset, interleave_datasets

    sources = [Dataset(pyarrow.json.read_json(path), fingerprint=str(nth)) for nth, path in enumerate(paths)]
    mixed = interleave_datasets(
        [source.shuffle(0) for source in sources], WEIGHTS, 0, stopping_strategy="all_exhausted"
    )
    mixed.select(range(sum(map(len, sources)))).to_json(output, batch_size=10_000, force_ascii=False)


def mix_is_right(output, *paths):
    import polars as pl

    rows, sources = pl.read_ndjson(output), list(map(pl.read_ndjson, paths))
    shares = [(rows["source"] == source["source"][0]).mean() for source in sources]
    is_near = all(abs(share - wanted) < 0.03 for share, wanted in zip(shares, WEIGHTS, strict=True))
    whole = pl.concat(sources)
    return is_near and len(rows) == len(whole) and rows.join(whole, rows.columns, "anti").is_empty()


def _fitted(path):
    import numpy as np
    import pandas as pd
    from sklearn.impute import SimpleImputer
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    table = pd.read_csv(path, engine="pyarrow")
    numbers = SimpleImputer(strategy="median").fit_transform(table.filter(like="x"))
    words = OneHotEncoder(sparse_output=False).fit_transform(table.filter(like="kind"))
    features = np.hstack([StandardScaler(copy=False).fit_transform(numbers), words])
    return {"features": features, "labels": table["label"].to_numpy()}


def fit(output, path):
    import numpy as np

    np.savez(output, **_fitted(path))


def fit_is_right(output, path):
    import numpy as np

    return all(np.allclose(np.load(output)[name], wanted) for name, wanted in _fitted(path).items())


def dedupe(output, path):
    import polars as pl

    pl.read_csv(path).unique().sample(fraction=1, shuffle=True, seed=0).write_csv(output)


def dedupe_is_right(output, path):
    import polars as pl

    return pl.read_csv(output).sort("id").equals(pl.read_csv(path).unique().sort("id"))


def windows(output, path):
    import numpy as np
    import pandas as pd
    from numpy.lib.stride_tricks import sliding_window_view

    frame = pd.read_csv(path, parse_dates=["day"]).sort_values("day", kind="stable")
    features, labels, indices = [], [], []
    for _, own in frame.groupby("shop", sort=False):
        values = own[["price", "temperature", "sold"]].to_numpy()
        features.append(sliding_window_view(values[:-HORIZON], WINDOW, axis=0).transpose(0, 2, 1))
        labels.append(sliding_window_view(own["sold"].to_numpy()[WINDOW:], HORIZON))
        indices.append(own.index[WINDOW - 1 : -HORIZON])
    np.savez(
        output,
        features=np.concatenate(features),
        labels=np.concatenate(labels),
        indices=np.concatenate(indices),
    )


def windows_is_right(output, path):
    import numpy as np
    import polars as pl

    table, arrays = pl.read_csv(path), np.load(output)
    shops = table["shop"].n_unique()
    values = table.select("price", "temperature", "sold").to_numpy()
    last_rows = arrays["indices"]
    is_complete = np.array_equal(
        np.sort(last_rows), np.arange((WINDOW - 1) * shops, len(table) - HORIZON * shops)
    )
    rows = last_rows[::97, None] + shops * np.arange(1 - WINDOW, HORIZON + 1)
    has_history = np.array_equal(arrays["features"][::97], values[rows[:, :WINDOW]])
    return is_complete and has_history and np.array_equal(arrays["labels"][::97], values[rows[:, WINDOW:], 2])


def sparse(output, path):
    from sklearn.datasets import dump_svmlight_file, load_svmlight_file
    from sklearn.model_selection import train_test_split

    train, test, train_labels, test_labels = train_test_split(*load_svmlight_file(path), test_size=0.2)
    dump_svmlight_file(train, train_labels, output.format(split="train"))
    dump_svmlight_file(test, test_labels, output.format(split="test"))


def sparse_is_right(output, path):
    from sklearn.datasets import load_svmlight_files

    names = [path, output.format(split="train"), output.format(split="test")]
    whole, train, test = load_svmlight_files(names)[::2]
    return train.shape[0] == 4 * test.shape[0] and train.nnz + test.nnz == whole.nnz


def codes(output, path):
    import numpy as np
    import pandas as pd
    from sklearn.preprocessing import OrdinalEncoder

    table = pd.read_csv(path, engine="pyarrow")
    table["user"] = OrdinalEncoder().fit_transform(table[["user"]])[:, 0]
    np.savez(output, features=table.to_numpy())


def codes_is_right(output, path):
    import numpy as np
    import polars as pl

    wanted = pl.read_csv(path)["user"].rank("dense") - 1
    return np.array_equal(np.load(output)["features"][:, 0], wanted)


if __name__ == "__main__":
    sys.exit(globals()[sys.argv[1]](*sys.argv[2:]) is False)
