"""What to tell someone who has pasted a cinder.conf."""

_CAN_GO = "is Cinder's, and can go"

_SECTIONS = frozenset(
    """
    barbican barbican_service_user brcd_fabric_example cache cinder_sys_admin cisco_fabric_example coordination cors
    fc-zone-manager glance healthcheck key_manager keymgr nova os_brick oslo_concurrency
    oslo_messaging_amqp oslo_messaging_kafka oslo_messaging_notifications oslo_middleware oslo_reports
    oslo_versionedobjects privsep privsep_entrypoint privsep_osbrick profiler service_user ssl vault
    """.split()  # noqa: SIM905
)
_OPTIONS = frozenset(
    """
    allow_availability_zone_fallback api_paste_config api_rate_limit cluster connection_recycle_time
    control_exchange db_max_retries debug default_availability_zone default_group_type default_log_levels
    enable_deferred_deletion enable_force_upload enable_new_services enable_unsupported_driver enable_v2_api
    enable_v3_api executor_thread_pool_size graceful_shutdown_timeout idle_timeout lock_path lvm_mirrors
    lvm_share_target lvm_suppress_fd_warnings max_overflow max_pool_size max_retries my_ip notification_driver
    os_region_name osapi_max_limit osapi_volume_extension periodic_fuzzy_delay periodic_interval pool_timeout
    rbd_concurrent_flatten_operations rbd_exclusive_cinder_pool rbd_flatten_volume_from_snapshot
    rbd_store_chunk_size report_discard_supported report_dynamic_total_capacity retry_interval rootwrap_config
    rpc_backend scheduler_driver slave_connection snapshot_name_template suppress_requests_ssl_warnings
    syslog_log_facility use_chap_auth use_forwarded_for use_journal use_multipath_for_image_xfer use_stderr use_syslog
    verbose volume_clear_ionice volume_clear_size volume_dd_blocksize volume_name_template volumes_dir
    """.split()  # noqa: SIM905
)
_FAMILIES = (
    *("backup_", "chap_", "cinder_internal_", "glance_", "image_", "iscsi_", "log_", "logging_", "nas_", "nfs_"),
    *("nova_", "quota_", "rabbit_", "rados_", "replication_", "san_", "target_"),
)
_COUNTERPARTS = {
    "lvm_max_over_subscription_ratio": "max_over_subscription_ratio",
    "nfs_shares_config": "path, on a share that you mount yourself",
    "nfs_sparsed_volumes": "thin_provisioning",
    "osapi_volume_listen": "[api] host",
    "osapi_volume_listen_port": "[api] port",
    "osapi_volume_workers": "[api] workers",
    "quota_gigabytes": "`capacity quota set`",
    "quota_volumes": "`capacity quota set`",
    "sql_connection": "[database] connection",
    "storage_availability_zone": "backend_availability_zone, in [backend_defaults]",
    "volume_copy_bps_limit": "[rebalance] rate_limit_mb",
}
#: Our driver that runs Cinder's.
ADAPTER = "cinder"


def about_section(name: str) -> str | None:
    return f"this section {_CAN_GO}" if name in _SECTIONS else None


def has_option(name: str) -> bool:
    """Whether Cinder has an option of exactly this name. A known prefix is not enough."""
    return name in _OPTIONS or name in _COUNTERPARTS


def about_option(name: str) -> str | None:
    if name in _COUNTERPARTS:
        return f"is Cinder's; here it is {_COUNTERPARTS[name]}"
    return _CAN_GO if name in _OPTIONS or name.startswith(_FAMILIES) else None


def is_driver(name: str) -> bool:
    """Whether this `volume_driver` is one of Cinder's, or the adapter that runs them."""
    return name.lower() == ADAPTER or name.startswith("cinder.")


def is_replaced(name: str) -> bool:
    """Whether Cinder's driver would take this option, though only one of ours has that effect here."""
    return name in ("lvm_max_over_subscription_ratio", "storage_availability_zone", "volume_copy_bps_limit")
