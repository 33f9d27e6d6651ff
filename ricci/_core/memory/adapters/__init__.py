"""One adapter for each framework. All that Ricci knows of a framework, its private parts included, is here."""
