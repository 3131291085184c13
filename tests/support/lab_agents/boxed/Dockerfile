ARG BASE
FROM $BASE
RUN mkdir -p /run/store /data && chown app /run/store /data
COPY . /srv/
USER app
WORKDIR /srv/www
EXPOSE 8000
HEALTHCHECK CMD test -e /run/store/healthy
CMD ["/srv/start"]
