"""Published corpora, each in its authors' own format."""

from jaxdialog.data.readers.published import dailydialog

READERS = {"dailydialog": dailydialog.open_corpus}
