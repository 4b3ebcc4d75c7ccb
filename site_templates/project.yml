# The participants of a federation, in NVFlare's project format. Edit a copy, then run:
#   octfl provision project.yml --out kits
api_version: 3
name: octfl
participants:
  # The server's name is the host name at which the hospitals reach it. "localhost" listens on loopback only.
  - name: localhost
    type: server
    org: consortium
    fed_learn_port: 8002

  # One entry per hospital. Names take letters, digits, - and _; orgs take no -.
  # Jobs that set "gpus" start only where that much capacity is declared and free.
  - name: hospital-a
    type: client
    org: hospital_a
    capacity: {num_of_gpus: 0, mem_per_gpu_in_GiB: 0}
  - name: hospital-b
    type: client
    org: hospital_b
    capacity: {num_of_gpus: 0, mem_per_gpu_in_GiB: 0}

  # Admins are named by e-mail address. A project_admin or a lead can submit jobs.
  - name: admin@example.org
    type: admin
    org: consortium
    role: project_admin

# If a hospital reaches the internet only through a proxy, everyone needs gRPC. Remove the # from these lines:
# builders:
#   - path: nvflare.lighter.impl.workspace.WorkspaceBuilder
#   - path: nvflare.lighter.impl.static_file.StaticFileBuilder
#     args: {scheme: grpc}
#   - path: nvflare.lighter.impl.cert.CertBuilder
#     args: {root_valid_days: 3650}
