"""Write the corpus on which the shipped models were trained. Needs `pip install nltk mwparserfromhell`.

python benchmarks/sparse_corpus.py corpus.txt --nltk NLTK_DATA/corpora --wikipedia DUMP.bz2 --manuals FILE...

Passages are shuffled, so that every range of the file, including the held-out end, has the same mixture of sources.
"""

import argparse
import bz2
import random
import re
from pathlib import Path
from xml.etree import ElementTree

import mwparserfromhell
from nltk.tokenize.treebank import TreebankWordDetokenizer

NOVELISTS = ("austen", "bryant", "burgess", "carroll", "chesterton", "edgeworth", "melville")
PASSAGE_LENGTH = 2500  # characters
MAX_PASSAGE_COUNTS = {  # passages from each source
    "Wikipedia": 1100,
    "MASC": 900,
    "novels": 1000,
    "State of the Union": 150,
    "Europarl": 150,
    "manuals": 150,
}


def read_wikipedia(dump):
    for element in ElementTree.fromstring(bz2.decompress(dump.read_bytes())).iterfind(".//{*}text"):
        markup = re.sub(r"<ref[^>]*/>|<ref.*?</ref>|\{\|.*?\|\}", "", element.text or "", flags=re.DOTALL)
        lines = mwparserfromhell.parse(markup).strip_code().splitlines()
        yield from (line.strip() + "\n\n" for line in lines if len(line) > 100 and "|" not in line)


def read_masc(directory):
    """Yield MASC's sentences without their tags. One file in five stays pre-tokenised, as many corpora are."""
    spam = {
        line.split()[0] for line in read_text_file(directory / "categories.txt").splitlines() if line.endswith("spam")
    }
    paths = [path for path in sorted(directory.glob("*/*.txt")) if path.relative_to(directory).as_posix() not in spam]
    for index, path in enumerate(paths):
        for sentence in read_text_file(path).splitlines():
            words = [word.rpartition("_")[0] for word in sentence.split()]
            if words:
                yield (" ".join(words) if index % 5 == 0 else TreebankWordDetokenizer().detokenize(words)) + " "


def read_paragraphs(paths):
    for path in sorted(paths):
        yield from (
            " ".join(part.split()) + "\n\n" for part in re.split(r"\n\s*\n", read_text_file(path)) if part.strip()
        )


def read_lines(paths):
    for path in sorted(paths):
        yield from (line.strip() + "\n" for line in read_text_file(path).splitlines() if line.strip())


def read_text_file(path):
    return path.read_text(encoding="utf-8", errors="ignore")


def join_passages(pieces):
    passage = ""
    for piece in pieces:
        passage += piece
        if len(passage) >= PASSAGE_LENGTH:
            yield passage.strip()
            passage = ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--nltk", type=Path, required=True)
    parser.add_argument("--wikipedia", type=Path, required=True)
    parser.add_argument("--manuals", type=Path, nargs="+", required=True)
    arguments = parser.parse_args()
    sources = {
        "Wikipedia": read_wikipedia(arguments.wikipedia),
        "MASC": read_masc(arguments.nltk / "masc_tagged"),
        "novels": read_paragraphs(p for p in (arguments.nltk / "gutenberg").iterdir() if p.name.startswith(NOVELISTS)),
        "State of the Union": read_lines((arguments.nltk / "state_union").glob("*.txt")),
        "Europarl": read_lines((arguments.nltk / "europarl_raw" / "english").glob("*.en")),
        "manuals": read_paragraphs(arguments.manuals),
    }
    rng = random.Random(0)
    corpus = []
    for name, pieces in sources.items():
        candidates = [passage for passage in join_passages(pieces) if len(passage) < 3 * PASSAGE_LENGTH]
        candidates = rng.sample(candidates, min(len(candidates), MAX_PASSAGE_COUNTS[name]))
        print(f"{name}: {sum(map(len, candidates)):,} characters")
        corpus += candidates
    rng.shuffle(corpus)
    arguments.out.write_text("\n\n".join(corpus), encoding="utf-8")


if __name__ == "__main__":
    main()
