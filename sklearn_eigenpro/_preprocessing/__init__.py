"""Training data: its container, duplicate samples, and splits that do not leak."""

from .column_encoder import ColumnEncoder
from .columns import explain_raw_columns, is_data_frame
from .dataset import Dataset, Task
from .duplicates import find_first_occurrences
from .near_duplicates import infer_groups, label_near_duplicates
from .sphere import check_angle_names, convert_to_unit_vectors, pull_back_to_angles
from .splits import (
    assign_folds,
    decode_classes,
    find_scorable,
    join_some_replicates,
    label_leave_out_units,
    split_validation,
)
from .training_set import TrainingSet, average_by_label, cap_largest_weight
