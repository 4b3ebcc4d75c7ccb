# This hospital's settings. No job can change them, and none of them leaves the site.
# They are read when a job starts. Relative paths start from this file's folder.
format: 1

# The scans: one folder per class, or any tree with labels.csv. octfl only reads it.
data: $data

# The label table, if it is not labels.csv in the data folder.
labels: null

# The audit log, the key behind scan ids, and the cache. Back it up, and keep it as private as the scans.
state: ../state

# This site's class names, mapped to the study's. For example: {Drusen: DRUSEN, healthy: NORMAL}
spellings: {}

# The class names that may leave the site, such as [CNV, DME, NORMAL]. With any other label in its data, the site
# stays out of jobs. With null, every folder name or label is sent as a class, even one that names a patient.
classes: null

# What happens when a method wants to change a label. The source labels are never written.
#   review  It is logged as a proposal, and used only once a person has accepted it.
#   apply   It is logged and used at once.
#   never   It is logged as a proposal, and never used.
label_edits: review

# No statistic over fewer scans than this leaves the site.
min_class_count: 5

# Whether the site sends its classes' mean features and their scatter when a run ends with a Mahalanobis head.
# With false it still gets a personal head, from the other sites' statistics and its own.
head_statistics: true

# The methods that jobs may run here, such as [label-check, concord]. null allows every installed one.
allowed_methods: null

# auto, cpu or cuda:N. With auto the job chooses, and by default takes a GPU if there is one.
device: auto

# CPU threads. With null the job chooses, and by default takes every core.
threads: null

# Where decoded scans are kept. With null, in the state folder.
cache: null

# Sites on one machine that name the same folder here take turns at its cores.
turns: null
