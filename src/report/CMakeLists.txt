# The page's own files become one string in the binary. Editing one of them configures the build again.
function(read_page_files variable)
  set(whole "")
  foreach(name ${ARGN})
    file(READ page/${name} text)
    string(APPEND whole "${text}")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page/${name})
  endforeach()
  set(${variable} "${whole}" PARENT_SCOPE)
endfunction()

read_page_files(STYLE style.css)
read_page_files(SCRIPT elements.js numbers.js chart.js curves.js spans.js texts.js main.js)
read_page_files(PAGE index.html)
string(CONFIGURE "${PAGE}" PAGE @ONLY)
file(CONFIGURE OUTPUT page_template.inc CONTENT "R\"page(@PAGE@)page\"\n" @ONLY)

add_layer(report trainer_base)
target_include_directories(trainer_report PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
