"""Exported vectors in a faiss index, for approximate neighbours in less time than a pass over the table.

    pip install faiss-cpu
    bigkge export run --out vectors.parquet
    python examples/faiss_search.py vectors.parquet London

The index gives `bigkge neighbours`' answers, not `predict`'s: those also need the relation and the prior.
"""

import argparse

import faiss
import pyarrow.compute as pc
import pyarrow.parquet as pq

LINKS = 32  # of each node in the HNSW graph


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("vectors")
    parser.add_argument("name")
    parser.add_argument("--top", type=int, default=5)
    options = parser.parse_args()
    table = pq.read_table(options.vectors)
    if (asked := pc.index(table["name"], options.name).as_py()) < 0:
        parser.error(f"{options.vectors} has no entity called {options.name!r}")
    vectors = pc.list_flatten(table["embedding"]).to_numpy().reshape(len(table), -1).copy()
    faiss.normalize_L2(vectors)  # so that an inner product is a cosine
    index = faiss.IndexHNSWFlat(vectors.shape[1], LINKS, faiss.METRIC_INNER_PRODUCT)
    index.add(vectors)
    (similarities,), (rows,) = index.search(vectors[asked, None], options.top + 1)
    found = [(similarity, row) for similarity, row in zip(similarities, rows, strict=True) if row not in (asked, -1)]
    for similarity, row in found[: options.top]:
        print(f"{similarity:.4f}  {table['name'][row]}")


if __name__ == "__main__":
    main()
