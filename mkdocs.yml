site_name: octfl
site_description: Federated learning on retinal OCT when the labels can't all be trusted
site_dir: build/site
use_directory_urls: false

theme:
  name: material
  font: false  # the site loads nothing from other hosts
  features: [navigation.sections, navigation.tabs, content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorials:
      - tutorial/getting-started.md
      - tutorial/study.md
  - How-to guides:
      - Researcher:
          - how-to/researcher/splitting.md
          - how-to/researcher/grids.md
          - how-to/researcher/backbones.md
          - how-to/researcher/using-the-model.md
      - Consortium lead:
          - how-to/lead/consortium.md
          - how-to/lead/classes.md
          - how-to/lead/evaluation.md
          - how-to/lead/nvflare-tools.md
      - Hospital engineer:
          - how-to/engineer/hospital.md
          - how-to/engineer/data.md
          - how-to/engineer/pacs.md
          - how-to/engineer/withdrawal.md
      - Clinician or auditor:
          - how-to/clinician/suspects.md
          - how-to/clinician/review.md
          - how-to/clinician/audit.md
      - Developer:
          - how-to/developer/new-method.md
  - Concepts:
      - concepts/label-check.md
      - concepts/concord.md
      - concepts/cases.md
      - concepts/methods.md
      - concepts/what-leaves.md
      - concepts/differential-privacy.md
      - concepts/architecture.md
  - Reference:
      - reference/settings.md
      - reference/commands.md
      - reference/python.md
      - reference/report.md
      - reference/data-formats.md
      - reference/label-tables.md
      - reference/audit-format.md
      - reference/benchmarks.md
      - reference/performance.md
      - reference/glossary.md
