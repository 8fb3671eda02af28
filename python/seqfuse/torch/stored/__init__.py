"""Opening the pickles of earlier releases."""
