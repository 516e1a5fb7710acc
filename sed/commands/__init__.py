"""One module for each command of `lobcod-sed`. Its `main` takes the options that `sed.cli` parses."""
