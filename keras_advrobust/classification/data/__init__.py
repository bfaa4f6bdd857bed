"""From CT files to training batches for classification.

`datasets` opens a data set, `layouts` chooses its reader from `formats`, and `samples` holds it in
memory. `splits` makes and checks splits, `inspection` serves check_data, and `pipeline` batches.
"""
