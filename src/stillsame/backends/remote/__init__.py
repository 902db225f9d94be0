"""A model in another interpreter, as one more subject. `stillsame.worker` is the other end."""
