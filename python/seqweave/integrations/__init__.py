"""`parallelize` for other libraries' models. A library is imported only when its model is met."""
