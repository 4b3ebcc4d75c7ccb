# This hospital's settings. No job can change them, and none of them leaves the site.
# They are read when a job starts. Relative paths start from this file's folder.
format: 1

# The scans: one folder per class, or any tree with labels.csv. octfl only reads it.
data: $data

# The state folder: the audit log, the key for scan ids, and the cache. Back it up, and keep it as private as the scans.
state: ../state

# The class names that may leave the site. 'site init' lists those that it found: check that none names a patient.
# If the data has any other label, the site refuses jobs. With null, the site discloses only the names that at least
# min_class_count patients share, and scans of other classes are not used unless the run has that class anyway.
classes: $classes

# What happens when a method wants to change a label. The source labels are never written.
#   review  It is logged as a proposal, and used only once a person has accepted it.
#   apply   It is logged and used at once.
#   never   It is logged as a proposal, and never used.
label_edits: review

# No statistic over fewer patients than this leaves the site, unless it is masked or noised.
min_class_count: 5

# With true, the site refuses any job in which the coordinator would see this site's weights or sums unmasked.
require_secure_aggregation: false

# The differential privacy budget for each patient over all runs, as an epsilon at delta = 1e-5. With a number, the
# site refuses any job that would exceed it, and any job that is not differentially private.
epsilon_budget: null

# With true, a copy of every outgoing message is kept in STATE/outbox/. Each training round adds the size of a model.
keep_messages: false

# Whether the site sends its class means and feature scatter, from which concord's first head and the Mahalanobis
# head are fitted. With false the site still trains, and gets a personal head from the other sites' statistics.
head_statistics: true

# The methods that jobs may run here, such as [label-check, concord]. null allows every installed one.
allowed_methods: null

# auto, cpu or cuda:N. With auto the job chooses, and by default takes a GPU if there is one.
device: auto

# CPU threads. With null the job chooses, and by default takes every core.
threads: null

# Where decoded scans are kept. With null, in the state folder.
cache: null

# The cache's size limit in GiB, beyond which the least recently used entries are dropped. With null, 20.
cache_gib: null

# A lock folder for sites that share one machine. Sites that name the same folder take turns using the CPU cores.
turns: null

# How to read the data. These options and 'classes' may also be set in a reading.yaml in the data folder, which
# applies wherever this file keeps the default. Try them with: octfl data check DATA --reading THIS_FILE

# The label table, if it is not labels.csv in the data folder, and the sheet of a workbook that has several.
labels: null
sheet: null

# The table's headers for file, label, patient, frame, eye, visit and split, if they are unusual. For example:
# {label: Final grade, patient: MRN, eye: null}. With null, a column is not used.
columns: {}

# Columns to ignore when rows are matched to scans, such as [HbA1c, "lab_*"]. If any other column varies, one row
# cannot label several scans.
ignore_columns: []

# REDCap's data dictionary, if it is not next to the table under its default name.
dictionary: null

# What the codes of the eye column mean. For example: {1: OD, 2: OS, 3: OU}
eyes: {}

# Whether ambiguous dates put the day first, so that 03/04/2024 is in April; and by how many days a row's date may
# differ from a scan's.
day_first: null
visit_within_days: 0

# This site's labels, mapped to classes. null leaves those scans out, and "unlabelled" keeps them without a label. For
# example: {Drusen: DRUSEN, healthy: NORMAL, ungradable: null, pending: unlabelled}
spellings: {}

# The columns that a job may report scores by, such as [sex, age, device]. Each is a column of the label table, or
# else the sex, eye or device that the files give. An age counts by its decade. Values that min_class_count patients
# share leave the site as text.
subgroups: []

# Without a table: the depth of the class folders, if octfl cannot tell. 2 is for export/CNV/.
class_level: null

# Where paths hold the patient, eye, volume or visit. For example: "{patient}/{volume}_{eye}/*"
path_pattern: null

# The depth of the folders that each number their patients afresh: 1 for CNV/1/ and DME/1/. 0 says that none do.
id_level: null

# The pixels to cut from each side of exported pictures, to remove a fundus view or a caption. For example:
# {left: 496, bottom: 100}, and if only some need it, files: "screens/*". It changes the scans' pixels, so
# earlier decisions on their labels no longer apply.
crop: null

# Paths to leave out, such as ["*_fundus.jpg"], and words of series descriptions, such as [disc, anterior].
skip_files: []
skip_series: []

# DICOM that declares burned-in text, and secondary captures, can show a patient's name. Load them only once
# you have seen that they are B-scans, and that the crop removes any text.
load_burned_in: false
load_secondary_captures: false

# Whether to load circular scans around the optic disc, where the file identifies them as such.
load_circle_scans: false

# Whether `octfl predict` gives a class even to pictures that do not look like upright B-scans.
classify_flawed: false
