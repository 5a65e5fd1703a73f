"""One public function per command, and the batch runner and output formats that they share."""
