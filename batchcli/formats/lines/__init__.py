"""Formats that have one row on each line, and are not delimited text: plain text, LIBSVM, fastText and ARFF."""
