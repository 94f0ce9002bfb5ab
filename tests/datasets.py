def ids_of(dataset, index):
    start = int(dataset.pointers[index]) // dataset.tokens.itemsize
    return dataset.tokens[start : start + int(dataset.lengths[index])]
