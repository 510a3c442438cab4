version: v2
modules:
  - path: .
lint:
  use:
    - STANDARD
    - COMMENT_SERVICE
    - COMMENT_RPC
    - COMMENT_MESSAGE
    - COMMENT_ENUM
  except:
    # Services are named for what they hold: Topics, Messages, Cluster.
    - SERVICE_SUFFIX
breaking:
  use:
    - FILE
