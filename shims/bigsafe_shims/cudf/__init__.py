"""The shim for cuDF, through pylibcudf."""
