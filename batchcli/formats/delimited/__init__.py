"""CSV and its dialects."""

# The one that each format's name stands for.
DELIMITERS = {"csv": ",", "tsv": "\t"}
