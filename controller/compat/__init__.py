"""The libraries as they are: private APIs, and the two kinds of Keras."""
