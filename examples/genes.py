"""From a file of genes, terms and papers to answers with their evidence.

    python examples/genes.py human-genes/edges.tsv.gz human-genes/text.tsv.gz work TP53 involved_in

The first file has the columns head, head_type, relation, tail and tail_type. The second has names, as `type::name`,
with their labels. The manual's page on data says where they come from. Run again, it only answers.
"""

import argparse
import logging
from pathlib import Path

import bigkge


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("edges", "labels", "folder", "gene", "relation"):
        parser.add_argument(name)
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    graph, out = Path(options.folder, "graph"), Path(options.folder, "run")
    if not graph.exists():
        columns = {"columns": ["head", "relation", "tail"], "types": ["head_type", "tail_type"]}
        bigkge.prepare(options.edges, graph, **columns, labels=options.labels, valid=0.01, test=0.02)
    bigkge.train(data=graph, out=out, on_epoch=lambda line: print(f"epoch {line['epoch']}: loss {line['loss']:.3f}"))
    run = bigkge.load(out)
    if not (out / "refinement" / "refinement.json").exists():
        run.refine()
    for answer in run.predict(options.gene, options.relation, top=3, explain=True):
        print(f"{answer['probability']:.0%}  {answer['label'] or answer['name']}")
        for evidence in answer["evidence"][:1]:
            print(
                f"    since {' and '.join(map(' '.join, evidence['labels']))} (confidence {evidence['confidence']:.2f})"
            )


if __name__ == "__main__":
    main()
