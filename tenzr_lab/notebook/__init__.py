"""The magics and the cache inspector. No other package imports IPython or ipywidgets."""
