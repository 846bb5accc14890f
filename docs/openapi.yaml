openapi: 3.1.0
info:
  title: trio-acp-harness
  version: "1"
  description: A coding agent over HTTP. Paths and limits are those of the default settings.
security:
  - bearer: []
paths:
  /api/acp/prompt:
    post:
      operationId: prompt
      summary: Run a turn and return its answer. Hanging up cancels it.
      requestBody: {$ref: "#/components/requestBodies/Turn"}
      responses:
        "200":
          description: The turn finished.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Answer"}
        "400": {$ref: "#/components/responses/BadInput"}
        "401": {$ref: "#/components/responses/Unauthenticated"}
        "403": {$ref: "#/components/responses/OtherSite"}
        "408": {$ref: "#/components/responses/SlowBody"}
        "409": {$ref: "#/components/responses/Busy"}
        "413": {$ref: "#/components/responses/TooLarge"}
        "415": {$ref: "#/components/responses/NotJson"}
        "502": {$ref: "#/components/responses/Failed"}
        "503": {$ref: "#/components/responses/Unavailable"}
  /api/acp/stream:
    post:
      operationId: stream
      summary: Run a turn and stream its text. Hanging up cancels it.
      requestBody: {$ref: "#/components/requestBodies/Turn"}
      responses:
        "200":
          description: >-
            Each event's data is the next piece of the answer. The stream ends normally if the
            turn finished, and is aborted if it failed.
          content:
            text/event-stream:
              schema:
                description: One event.
                type: object
                required: [data]
                properties:
                  data: {type: string}
        "400": {$ref: "#/components/responses/BadInput"}
        "401": {$ref: "#/components/responses/Unauthenticated"}
        "403": {$ref: "#/components/responses/OtherSite"}
        "408": {$ref: "#/components/responses/SlowBody"}
        "409": {$ref: "#/components/responses/Busy"}
        "413": {$ref: "#/components/responses/TooLarge"}
        "415": {$ref: "#/components/responses/NotJson"}
        "502": {$ref: "#/components/responses/Failed"}
        "503": {$ref: "#/components/responses/Unavailable"}
        "505": {$ref: "#/components/responses/NotHttp11"}
  /api/acp/sessions:
    get:
      operationId: sessions
      summary: The caller's sessions that are open in this process, sorted by name.
      responses:
        "200":
          description: The sessions.
          content:
            application/json:
              schema:
                type: array
                items: {$ref: "#/components/schemas/Session"}
        "401": {$ref: "#/components/responses/Unauthenticated"}
        "403": {$ref: "#/components/responses/OtherSite"}
        "503": {$ref: "#/components/responses/Unavailable"}
  /api/acp/sessions/{name}:
    delete:
      operationId: close
      summary: Close one of the caller's sessions.
      parameters:
        - name: name
          in: path
          required: true
          schema: {$ref: "#/components/schemas/Name"}
      responses:
        "204": {description: "The name is free, whether or not it was in use."}
        "400": {$ref: "#/components/responses/BadInput"}
        "401": {$ref: "#/components/responses/Unauthenticated"}
        "403": {$ref: "#/components/responses/OtherSite"}
        "503": {$ref: "#/components/responses/Unavailable"}
  /api/acp/health:
    get:
      operationId: health
      summary: Whether the agent is up. This starts none.
      security: []
      responses:
        "200":
          description: The agent is running, or has not been needed yet.
          content: &health
            application/json:
              schema: {$ref: "#/components/schemas/Health"}
        "403": {$ref: "#/components/responses/OtherSite"}
        "503":
          description: The agent fails to start, or the client is closed.
          content: *health
components:
  securitySchemes:
    bearer: {type: http, scheme: bearer}
  requestBodies:
    Turn:
      required: true
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Turn"}
          example: {prompt: Summarize the README, session: review-1, timeout: 2m}
  responses:
    BadInput:
      description: The body or the name is not valid.
      content: &error
        application/json:
          schema: {$ref: "#/components/schemas/Error"}
    Unauthenticated:
      description: Credentials are missing or not valid.
      content: *error
    OtherSite:
      description: A request without credentials came from another origin, or for a foreign host.
      content: *error
    SlowBody:
      description: The body did not arrive in 30 seconds.
      content: *error
    Busy:
      description: The session is still running an earlier turn.
      content: *error
    TooLarge:
      description: The body is too large.
      content: *error
    NotJson:
      description: The body is not uncompressed application/json.
      content: *error
    Failed:
      description: The turn failed or timed out. Its requestId finds the details in the log.
      content: *error
    Unavailable:
      description: The pool is full, or the issuer's keys cannot be fetched.
      headers:
        Retry-After:
          required: true
          schema: {type: integer}
      content: *error
    NotHttp11:
      description: A stream needs HTTP/1.1.
      content: *error
  schemas:
    Name:
      type: string
      pattern: "^[A-Za-z0-9][A-Za-z0-9._-]{0,108}$"
    Override:
      description: Refused unless allow_request_overrides is on and the agent offers it.
      type: [string, "null"]
      minLength: 1
      maxLength: 256
    Turn:
      type: object
      additionalProperties: false
      required: [prompt]
      properties:
        prompt: {type: string, minLength: 1, maxLength: 32000, description: Not only white space.}
        session:
          description: Without one, the turn has a throwaway session.
          anyOf: [{$ref: "#/components/schemas/Name"}, {type: "null"}]
        timeout:
          description: Seconds, ISO 8601 (PT30S), or 30s, 10m and the like. At most max_timeout.
          anyOf:
            - {type: number, exclusiveMinimum: 0, maximum: 600}
            - {type: string, minLength: 1, maxLength: 256}
            - {type: "null"}
        model: {$ref: "#/components/schemas/Override"}
        provider: {$ref: "#/components/schemas/Override"}
        mode: {$ref: "#/components/schemas/Override"}
    Answer:
      type: object
      additionalProperties: false
      required: [content, stopReason, error, requestId]
      properties:
        content: {type: string}
        stopReason:
          type: string
          description: "As ACP spells it: end_turn, max_tokens, max_turn_requests, refusal, cancelled."
        error: {type: "null"}
        requestId: {type: string}
    Error:
      type: object
      additionalProperties: false
      required: [content, stopReason, error, requestId]
      properties:
        content: {type: "null"}
        stopReason: {type: "null"}
        error: {type: string}
        requestId: {type: string}
    Session:
      type: object
      additionalProperties: false
      required: [name, sessionId, title, updatedAt]
      properties:
        name: {$ref: "#/components/schemas/Name"}
        sessionId: {type: string}
        title: {type: [string, "null"]}
        updatedAt: {type: [string, "null"]}
    Health:
      type: object
      additionalProperties: false
      required: [healthy, runtime]
      properties:
        healthy: {type: boolean}
        runtime: {type: string}
