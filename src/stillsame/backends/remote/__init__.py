"""A model in another interpreter, as one more runner. `stillsame.worker` is the other end."""
