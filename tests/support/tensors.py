"""A worker extension that takes a weight update, and can say how many tensors it named."""


class Counter:
    def update_weights(self, update_info):
        self.tensors = len(update_info["names"])

    def count(self):
        return self.tensors
