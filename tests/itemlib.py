"""A map-style dataset made of a function."""

from torch.utils import data


class Items(data.Dataset):
    def __init__(self, size, make):
        self.size, self.make = size, make

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.make(index)
