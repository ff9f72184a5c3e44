version: v2
lint:
  use: [STANDARD]
  # The services are named for what they are: hecopipe.v1.Scheduler, .Stage, .Worker and .Link.
  except: [SERVICE_SUFFIX]
breaking:
  use: [FILE]
