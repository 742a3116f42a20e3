"""Table I/O, column encoding, and the table model behind the estimator and the commands."""

from pft3a_fast.tables.cells import MISSING_WORDS, NUMBER_PATTERN, Vocabulary, count_texts
from pft3a_fast.tables.column_monitor import ColumnMonitor
from pft3a_fast.tables.column_types import ColumnType, infer_column_types
from pft3a_fast.tables.columns import find_columns, format_names
from pft3a_fast.tables.csv_reading import CsvFormat
from pft3a_fast.tables.csv_validation import HEADER_ADVICE
from pft3a_fast.tables.encoder import LEFT_OUT_ADVICE, TableEncoder
from pft3a_fast.tables.frames import convert_to_frame
from pft3a_fast.tables.job import PredictionJob
from pft3a_fast.tables.labels import UNKNOWN, encode_labels, find_classes
from pft3a_fast.tables.model import TableModel
from pft3a_fast.tables.notation import Notation
from pft3a_fast.tables.number_parser import NumberParser
from pft3a_fast.tables.plot import check_plot_path, draw_report
from pft3a_fast.tables.predictor import Predictor, find_blank_rows
from pft3a_fast.tables.reading import TableFile, read_table
from pft3a_fast.tables.report import Report

__all__ = ["CsvFormat", "TableEncoder", "read_table"]  # the public API; the other names are internal
