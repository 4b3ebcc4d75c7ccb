"""CAFedCL (Wu et al., 2026), reconstructed: class prototypes and models averaged by each site's confidence."""
