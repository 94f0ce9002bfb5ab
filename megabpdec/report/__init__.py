"""`megabpdec report`: one offline HTML page. `runs.py` reads the folders, and `page.py` draws and writes the page."""
