"""The intermediate representation, and the passes that every back end shares."""
