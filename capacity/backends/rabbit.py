"""oslo.messaging's RabbitMQ transport, with queues that last only as long as their connection.

The library's own outlive their process: each command would leave a quorum queue, and calls would wait in the queue
of an agent that has gone. It has no option for exclusive queues, so this reaches into its driver.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import amqp
import kombu
import oslo_messaging
from oslo_config import cfg
from oslo_messaging import opts
from oslo_messaging._drivers import impl_rabbit

from capacity.config.values import Config
from capacity.errors import ConfigError
from capacity.plugins import did_you_mean

_GROUP = "oslo_messaging_rabbit"
_DEFAULTS = {
    # These now only make the exchange durable, and keep the library from warning of queues that we don't declare.
    "rabbit_quorum_queue": True,
    "rabbit_transient_quorum_queue": True,
    # A reply to a process that has gone holds a thread for this long.
    "kombu_missing_consumer_retry_timeout": 5,
    "kombu_reconnect_delay": 0,
    "rabbit_interval_max": 2,
}


class _ExclusiveConsumer(impl_rabbit.Consumer):  # type: ignore[misc]
    def __init__(self, exchange: str, name: str, callback: Callable[..., object], durable: bool) -> None:
        super().__init__(exchange, name, name, "topic", durable, False, True, callback)

    def declare(self, conn: Any) -> None:
        exchange = self.exchange if self.exchange_name else None
        self.queue = kombu.Queue(
            self.queue_name, exchange, self.queue_name, conn.channel, durable=False, exclusive=True
        )
        self.queue.declare()
        self._declared_on = conn.channel


class _Connection(impl_rabbit.Connection):  # type: ignore[misc]
    def declare_direct_consumer(self, topic: str, callback: Callable[..., object]) -> None:
        self.declare_consumer(_ExclusiveConsumer("", topic, callback, self.durable))

    def declare_topic_consumer(self, exchange_name: str, topic: str, callback: Callable[..., object]) -> None:
        # A server also asks for TOPIC alone, to share with others. Every call of ours names TOPIC.SERVER.
        if "." in topic:
            self.declare_consumer(_ExclusiveConsumer(exchange_name, topic, callback, self.durable))

    def declare_fanout_consumer(self, topic: str, callback: Callable[..., object]) -> None:
        """Nothing is broadcast."""

    def ensure(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().ensure(*args, **kwargs)
        except oslo_messaging.MessageUndeliverable:
            # Its confirmation is still unread, and would be taken for the next message's.
            try:
                self.connection.drain_events(timeout=1)
            except OSError:
                self.ensure_connection()
            raise


def open_transport(config: Config) -> Any:
    """This checks the options, and connects to nothing."""
    conf = _options(config)
    try:
        transport = oslo_messaging.get_rpc_transport(conf, config.conf.transport_url)
    except Exception:
        # Its message would repeat the password.
        place = config.place("DEFAULT", "transport_url")
        raise ConfigError(f"{place}: not a URL like rabbit://USER:PASSWORD@HOST:5672/") from None
    if isinstance(transport._driver, impl_rabbit.RabbitDriver):
        transport._driver._connection_pool.connection_cls = _Connection
    return transport


def close_transport(transport: Any) -> None:
    if isinstance(transport._driver, impl_rabbit.RabbitDriver) and (pool := transport._driver._connection_pool):
        # A connection on which a send is stuck comes back later, and would be kept alive in the pool for good.
        pool.put = _close
        for connection in list(pool.iter_free()):
            _close(connection)
    transport.cleanup()


def _close(connection: Any) -> None:
    with suppress(Exception):
        connection.close()


def is_refusal(error: BaseException | None) -> bool:
    """Whether the broker turned the user, the password or the virtual host away."""
    refusals = amqp.exceptions.AccessRefused, amqp.exceptions.NotAllowed
    return error is not None and (isinstance(error, refusals) or is_refusal(error.__context__))


def _options(config: Config) -> cfg.ConfigOpts:
    options = dict(opts.list_opts())[_GROUP]
    conf = cfg.ConfigOpts()
    conf([], default_config_files=[], default_config_dirs=[], use_env=False)
    conf.register_opts(options, _GROUP)
    for option, value in _DEFAULTS.items():
        conf.set_default(option, value, _GROUP)
    known = [option.dest for option in options]
    for option, text in config.foreign[_GROUP].items():
        place = config.place(_GROUP, option)
        if option not in known:
            raise ConfigError(f"{place}: unknown option{did_you_mean(option, known)}")
        try:
            conf.set_override(option, text, _GROUP)
        except ValueError as error:
            raise ConfigError(f"{place}: {error}") from None
    return conf
