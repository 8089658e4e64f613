"""The three ways in which files enter an origin: a send, a watch and a notice."""
