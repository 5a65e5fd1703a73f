"""The studio: a local page that turns clicks and drags into edits of a `Scene`. It only calls the library."""
