import common

own = common.own
