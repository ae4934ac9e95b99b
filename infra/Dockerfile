# From the repository's root: docker build -f infra/Dockerfile -t walbus .
FROM node:22-alpine AS build
WORKDIR /source
COPY . .
RUN npm ci --no-audit --no-fund && npm pack --pack-destination /tmp && npm install --global --prefix /walbus /tmp/walbus-*.tgz

FROM node:22-alpine
# pg_dump and pg_restore, for synchronize_structure.
RUN apk add --no-cache postgresql-client && mkdir /archive && chown node /archive
COPY --from=build /walbus /usr/local
USER 1000
ENV WALBUS_HOST=0.0.0.0
ENTRYPOINT ["walbus"]
