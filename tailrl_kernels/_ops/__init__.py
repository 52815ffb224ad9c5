"""A file for each family of ops: public function, checks, private op, fake and gradient."""
